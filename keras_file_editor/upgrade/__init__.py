"""Version rules: what makes a file from another Keras mean the same in the installed one."""
