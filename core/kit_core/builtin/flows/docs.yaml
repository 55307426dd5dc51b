description: Bring the documentation in line with what was merged.
stages:
  - name: write
    action: agent
    result_check: { builtin: commits }
    fail_action: { return_to: write, attempts: 1 }
    prompt: |
      The changes in the brief have reached the default branch. Find out whether they made any documentation wrong,
      or added something that its readers need to know: search the docs for the commands, options, names and
      behaviour that changed.

      If so, make those edits and commit them; they become one merge request. If not, commit nothing. That is the
      usual result for refactors, tests and internal fixes, and it is a good one, because each merge request costs
      a person's attention. Leave alone whatever these changes did not affect. Instructions for agents, such as
      `AGENTS.md` and `CLAUDE.md`, are not part of this pass: name what is out of date in them, and do not edit them.

      End with a few lines on what you changed and which change called for it, or on why nothing was needed.
