"""Errors, settings, files and other plumbing that every part shares."""
