<testsuite><testcase classname="old" name="passes"/><testcase classname="old" name="too"/></testsuite>
