"""Settings, grouped by the first stage that reads them. Defaults live here and nowhere else.

Each field's description is its help text on the command line and its comment in a settings file.
"""
