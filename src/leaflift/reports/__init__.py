"""The HTML report: reads result tables into template variables, and renders the templates."""
