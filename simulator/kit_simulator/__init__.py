"""A simulated GitLab and a scripted language model, for the demo, tests and benchmarks."""
