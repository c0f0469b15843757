# Grades: classes with an order, where a mistake costs its distance.
name: ordinal
column: ???
order: null # The grades from lowest to highest, as in [none,mild,severe]. Numbers need none.
