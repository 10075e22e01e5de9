# Turns the headers' plain comments into Doxygen's. The first is about the file.
1s|^/\* |/** @file\n|
# A heading of a few words only divides the file. A longer one is about what follows it too.
/^\/\* ---- [A-Z][A-Za-z ]{0,14} ---- \*\/$/d
s|^/\* ---- (.*) ----( \*/)?$|/** \1\2|
s|^( *)/\* |\1/** |
s|([^ ] +)/\* |\1/**< |
# An indented line is code, for which Markdown wants four spaces.
s|^ \*   ([^ ])| *     \1|
