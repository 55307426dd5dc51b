description: Run the project's tests on a clean checkout, with no agent.
stages:
  - name: test
    action: { builtin: test }
