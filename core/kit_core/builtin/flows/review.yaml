description: Review the change and give a verdict.
stages:
  - name: review
    action: agent
    result_check: verdict
