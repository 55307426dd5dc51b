"""Pure functions of text: redaction, Markdown, markers, mentions and diffs."""
