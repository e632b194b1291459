"""The reader's side: listing, comparing, triage, queries and replay."""
