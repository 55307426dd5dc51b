"""The web console and the offline HTML report. Both render the core's views and never use the installation's token."""
