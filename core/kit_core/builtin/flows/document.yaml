description: Write and commit documentation, then pass the project's tests on a clean checkout.
stages:
  - name: write
    action: agent
    result_check: { builtin: commits }
    fail_action: { return_to: write, attempts: 1 }
  - name: test
    action: { builtin: test }
    fail_action: { return_to: write, attempts: 2 }
