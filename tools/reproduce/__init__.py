"""Run the published studies, keep their results as small tables, and set them beside the published figures."""
