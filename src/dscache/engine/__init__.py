"""Running a step: plan what is missing, call, commit, assemble."""
