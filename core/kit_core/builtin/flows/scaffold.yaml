description: Write or revise a spec or an epic.
stages:
  - name: write
    action: agent
    result_check: { builtin: work-items }
    fail_action: { return_to: write, attempts: 2 }
