"""The trainer's side: envelope, fallbacks, runs and guards."""
