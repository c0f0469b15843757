name: technical
