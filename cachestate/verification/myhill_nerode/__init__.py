"""The Myhill-Nerode test of a world model (Vafa et al., 2024): compression, distinction precision and recall."""
