"""Renders results as Markdown and plots."""
