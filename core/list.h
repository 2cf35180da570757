// An intrusive queue, so that the I/O path allocates nothing. Nearly every file includes it, and
// Boost.Intrusive would add a third to the time of each build.
#pragma once

#include <utility>

namespace farblk {

// A base class for what can be in one List at a time. It leaves its list when destroyed.
class ListNode {
 public:
  ListNode() = default;
  ListNode(const ListNode&) = delete;
  ListNode& operator=(const ListNode&) = delete;
  ~ListNode() { unlink(); }

  bool is_linked() const { return next_ != this; }
  void unlink() {
    previous_->next_ = next_;
    next_->previous_ = previous_;
    previous_ = next_ = this;
  }

 private:
  template <class T>
  friend class List;

  void link_before(ListNode& position) {
    unlink();
    previous_ = position.previous_;
    next_ = &position;
    previous_->next_ = position.previous_ = this;
  }

  ListNode* previous_ = this;
  ListNode* next_ = this;
};

template <class T>
class List {
 public:
  class Iterator {
   public:
    explicit Iterator(ListNode* node) : node_(node) {}
    T& operator*() const { return static_cast<T&>(*node_); }
    void operator++() { node_ = node_->next_; }
    bool operator==(const Iterator&) const = default;

   private:
    ListNode* node_;
  };

  List() = default;
  List(const List&) = delete;
  List& operator=(const List&) = delete;
  ~List() {
    while (!empty()) head_.next_->unlink();
  }

  bool empty() const { return !head_.is_linked(); }
  T& front() { return static_cast<T&>(*head_.next_); }
  // Both take the item out of any list that it is in.
  void push_back(T& item) { item.ListNode::link_before(head_); }
  void push_front(T& item) {
    item.ListNode::unlink();
    item.ListNode::link_before(*head_.next_);
  }
  // Keeps the list sorted. It is quick for an item that belongs near the end.
  template <class Less>
  void insert_sorted(T& item, Less less) {
    item.ListNode::unlink();
    ListNode* next = &head_;
    while (next->previous_ != &head_ && less(item, static_cast<T&>(*next->previous_)))
      next = next->previous_;
    item.ListNode::link_before(*next);
  }
  T* pop_front() {
    if (empty()) return nullptr;
    T& item = front();
    item.ListNode::unlink();
    return &item;
  }
  // Moves all of `other` to the end of this list.
  void splice(List& other) {
    while (!other.empty()) push_back(other.front());
  }

  // `visit` may take the item that it is given out of the list.
  template <class Visit>
  void for_each(Visit visit) {
    for (ListNode* node = head_.next_; node != &head_;)
      visit(static_cast<T&>(*std::exchange(node, node->next_)));
  }

  Iterator begin() { return Iterator(head_.next_); }
  Iterator end() { return Iterator(&head_); }

 private:
  ListNode head_;
};

}  // namespace farblk
