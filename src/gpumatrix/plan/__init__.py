"""Decides what runs where. It touches nothing."""
