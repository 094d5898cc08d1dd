<testsuite name="s"><error>no database</error><testcase classname="s" name="passes"/></testsuite>
