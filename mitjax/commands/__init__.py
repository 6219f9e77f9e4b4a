"""The command line: flags, printing, exit statuses, and all settings that affect the whole process."""
