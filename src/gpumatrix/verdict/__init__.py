"""Turns a supervisor's events into verdicts.

Nothing here touches a process, a file or a clock, or names a framework or a launcher.
`attempt/` folds the events of one attempt, `blame/` finds its failures, and `ledger/` adds up the attempts of a try.
`judge_part` then makes a result of each part, `judge_launch` one of all parts, and `judge_session` one of all launches.
"""
