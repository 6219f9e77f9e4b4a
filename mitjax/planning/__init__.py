"""What a step costs on chips that are not there, by the account of their compiler."""
