"""Packages from elsewhere: Hugging Face repositories, folders and archives."""
