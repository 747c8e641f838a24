"""`orchestra drill`: tests the promise on a user's own script.

The drill launches the script with `Orders` in its environment. `_inside` acts on them in the
script's process, and answers with records in the scratch folder.
"""
