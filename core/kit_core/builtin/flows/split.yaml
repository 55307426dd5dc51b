description: Split a merged spec into epics.
stages:
  - name: split
    action: agent
    result_check: { builtin: work-items }
    fail_action: { return_to: split, attempts: 3 }
    prompt: |
      A spec has been merged. Split it into epics. Each becomes a merge request that a person reads and merges,
      and only then is it split into tasks, so write no tasks and no code now.

      Read the spec and the code that it touches first. An epic is a part of the spec that is worth having by
      itself and that would take a handful of tasks. Cut along what users can do, since layers ("the database",
      "the UI") cannot be judged alone. Use as few epics as the spec needs; one is right for a small spec. Every
      requirement belongs to exactly one epic, and no epic adds what the spec does not ask for.

      Write each to `.slopkit/plans/epics/<epic>/EPIC.md`:

      ```markdown
      ---
      spec: <the spec's id>
      blocked_by: [<ids of epics that it builds on; leave the key out if there are none>]
      ---
      # <What users can do once it is done>

      <The goal, the requirements that it covers, what it leaves out, and the decisions that its tasks share.>

      ## Acceptance criteria

      - <An outcome that someone can observe>
      ```

      If the brief shows an edit to the spec and epics that already exist, work from the difference alone. Add an
      epic for what is new, amend the file of one whose requirements changed, and delete the file of one that is
      no longer wanted, which proposes closing it. Keep ids as they are and leave the other epics untouched. Work
      that is merged is never redone: where it has to change, describe that change as new work. An edit that
      changes no requirement needs no change at all.

      Commit the files, and end with a few lines on how you cut the spec and on anything in it that was unclear.
