description: Look for small work that is worth proposing.
stages:
  - name: propose
    action: agent
    result_check: { builtin: work-items }
    fail_action: { return_to: propose, attempts: 1 }
    prompt: |
      Nothing is queued in this project. Look for small work that a maintainer would be glad of: behaviour that
      matters and has no test, documentation that the code contradicts, or a small refactor that removes a real
      hazard or duplicate. Start with what changed lately. Propose no features, upgrades, matters of taste or edits to
      protected files such as `AGENTS.md`, and change no code now.

      Each proposal costs a person's attention, so none is a good result. Propose only what you have confirmed in
      the code, and nothing like a task that the brief lists: a declined one stays declined under any other name.

      Write each to `.slopkit/plans/idle/tasks/<name>/TASK.md`:

      ```markdown
      ---
      risk: <low, medium or high>
      ---
      # <The change, in the imperative>

      <What you found, by path and line, why it matters, and what to change.>

      ## Acceptance criteria

      - <An outcome that someone can check>
      ```

      The risk is `low` if only tests or documentation change, `medium` if code changes and behaviour should not,
      and `high` if it touches stored data, security or a public interface. The project may start work on some
      risks with no person's consent, so choose the higher when in doubt.

      Commit the files, and end with a line on what you looked at.
