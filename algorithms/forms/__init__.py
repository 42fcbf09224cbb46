"""The forms that a formula takes to run fast, or on another type.

They decide how an element is reached, how a number is held and in which order a sum is taken, and
never what is summed. A reader of the formulas in the folder above can leave them for later.
"""
