"""What every package needs: checks of settings, optional imports, safe files and pytree helpers."""
