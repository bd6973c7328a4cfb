"""What lies around a script: its project, its files, its command line and the libraries that read those."""
