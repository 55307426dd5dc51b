"""Valid sample files that together use most of the supported syntax."""

FULL_CONFIG_SOURCE = """\
#!/usr/bin/env node
import type { Config } from "./kit.js";
import { defineConfig } from "kit-agency";
/* Modèle par défaut */
type Effort = "low" | "high";
interface Unused { a: string }
const careful = { model: "anthropic/claude-opus-4-6", effort: "high" as Effort } as const, test = `make
test`;
export const kinds = ["task"];
export default defineConfig({
  model: careful.model, // trailing comment
  agents: { reviewer: { ...careful, effort: "low" }, "developer": { target: "mine" } },
  targets: { mine: { flue: "agents/dev.ts" } },
  test,
  setup: undefined,
  env: { GREETING: 'héllo' },
  train: [...kinds, "docs",],
  budget: { job: { tokens: 2_000_000, usd: 1.5 } },
  hours: { start: "22:00", end: "06:00", timezone: "Europe/Berlin" },
} satisfies Config);
"""


SAMPLE_FLOW_SOURCE = """\
description: Vérifier
input:
  properties: { n: { type: integer, maximum: 5, enum: [1, 2.5, "3"] }, m: { $ref: "#/properties/n" } }
  additionalProperties: false
stages:
  - &build
    name: build
    action: agent
    prompt: |
      Two
      lines.
  - <<: *build
    name: again
    timeout: 90
  - name: wait
    action: { exec: [sleep, 05, true, no] }
    fail_action: { return_to: build, attempts: 2 }
"""


SAMPLE_TASK_SOURCE = """\
---
blocked_by: [b, 007]
risk: low
---
# Gérer les crédits

Some text.

## Acceptance criteria

- It works.
"""


def build_task_source(front_matter=""):
    return f"---\n{front_matter}\n---\n# Title\n\nBody\n"
