"""The interactive configurator. form.py says what the form means, without Textual; app.py and screen.py show it."""
