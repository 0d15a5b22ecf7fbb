"""Text anonymization in the application: files, models, defenses, the attack and `privarena anonymize`."""
