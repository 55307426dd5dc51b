description: Write and commit the change, then pass the project's tests on a clean checkout.
stages:
  - name: build
    action: agent
    result_check: { builtin: commits }
    fail_action: { return_to: build, attempts: 1 }
  - name: test
    action: { builtin: test }
    fail_action: { return_to: build, attempts: 2 }
