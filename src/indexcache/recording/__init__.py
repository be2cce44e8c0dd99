"""Record and replay. The package is not named `replay`, since importing it would then hide that function."""
