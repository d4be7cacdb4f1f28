"""The only code that puts steps in order: export, image, push, deploy and lock."""
