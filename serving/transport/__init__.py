"""gRPC over HTTP/2, with each message's size and progress in view.

grpcio buffers a whole message before it says how long that is, and cannot tell a half-sent message
from an idle stream. Here a sender gets its flow-control window only once there is memory for it.
"""
