description: Name a test for each acceptance criterion, then run those tests on the base and on the head.
stages:
  - name: prove
    action: agent
    result_check: verdict
  - name: evidence
    action: { builtin: evidence }
    fail_action: { return_to: prove, attempts: 1 }
