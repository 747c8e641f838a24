"""The jobs that wrote the frozen folders, and that resume them. Add jobs, but change none.

Each has `train(*callbacks)`, which trains or resumes the folder `run`, and returns the weights.
Their draws are uniform, since libraries have changed other distributions between releases.
"""
