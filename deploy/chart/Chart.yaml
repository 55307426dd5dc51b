apiVersion: v2
name: kit-agency
description: Self-hosted coding agents for GitLab
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.31.0-0" # the first whose API server speaks version 5 of exec over WebSocket with no feature gate to set
