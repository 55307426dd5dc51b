description: Read the task and the code, and write the plan.
stages:
  - name: plan
    action: agent
    result_check: verdict
