"""Whether a plugin's estimator is what it claims, judged from the plugin contract alone."""
