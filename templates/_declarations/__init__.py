"""What the `family.py` of several families declare alike. No package holds it."""
