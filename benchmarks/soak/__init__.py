"""Kills runs at random moments, resumes them on other layouts, and compares them with uninterrupted runs."""
