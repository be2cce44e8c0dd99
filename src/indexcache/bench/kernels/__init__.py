"""The parts that time single ops. A part is a function that takes a `Setting` and yields `Result`s."""
