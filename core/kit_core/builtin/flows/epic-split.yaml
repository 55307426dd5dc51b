description: Split a merged epic into tasks.
stages:
  - name: split
    action: agent
    result_check: { builtin: work-items }
    fail_action: { return_to: split, attempts: 3 }
    prompt: |
      An epic has been merged. Split it into tasks. Each becomes a merge request that other agents plan, build,
      review and test with no person in between, so the task's file has to be enough for someone who has the
      repository and nothing else. Write no code now.

      Read the epic, its spec and the code that they touch first. A task is one change that can be reviewed in one
      sitting, brings its own tests, and leaves the default branch working when merged. Use as few as the epic
      needs, and see that together they meet all of its criteria. Where two tasks meet, fix the interface and
      write it into both.

      Write each to `.slopkit/plans/epics/<epic>/tasks/<task>/TASK.md`, in the folder of this epic:

      ```markdown
      ---
      blocked_by: [<ids of tasks that must be merged first; leave the key out if there are none>]
      ---
      # <The change, in the imperative>

      <What to change and why, where in the code, the constraints, and what is left to other tasks.>

      ## Acceptance criteria

      - <One behaviour that a test can show: it fails today and passes afterwards>
      ```

      A task waits for its blockers and all others run side by side. So name a blocker when a task needs that
      code or would rewrite the same lines, and never just to suggest an order.

      If the brief shows an edit to the epic and tasks that already exist, work from the difference alone. Add a
      task for what is new, amend the file of an unmerged one whose requirements changed, and delete the file of
      an unmerged one that is no longer wanted, which proposes closing it. Keep ids as they are and leave the other
      tasks untouched. A merged task is never edited or redone: where its result has to change, add a task for
      that change. An edit that changes no requirement needs no change at all.

      Commit the files, and end with a few lines on how you cut the epic and on anything in it that was unclear.
