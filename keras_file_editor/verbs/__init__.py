"""One module for each verb. The editor, the command and the widget all call these."""
