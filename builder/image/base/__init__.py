"""The base image: choosing it, bootstrapping one, and finding out what it holds."""
