"""What Catch2 and doctest share: both report in XML while their tests run."""
