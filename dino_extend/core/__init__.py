"""What every layer shares: errors, files, classes, detections, boxes, and pre- and post-processing."""
