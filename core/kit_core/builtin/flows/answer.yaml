description: Answer a person.
stages:
  - name: answer
    action: agent
