"""What happens to finished jobs as they age."""
